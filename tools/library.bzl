"""Python sources as runfiles. Other workspaces load this, so it needs no other repository."""

ATTRS = {
    "data": attr.label_list(allow_files = True),
    "deps": attr.label_list(),
    "srcs": attr.label_list(allow_files = [".py"]),
}

def runfiles(ctx, extra = []):
    return ctx.runfiles(ctx.files.srcs + ctx.files.data + extra).merge_all(
        [dep[DefaultInfo].default_runfiles for dep in ctx.attr.deps + ctx.attr.data],
    )

def _library_impl(ctx):
    return [DefaultInfo(files = depset(ctx.files.srcs), runfiles = runfiles(ctx))]

python_library = rule(_library_impl, attrs = ATTRS)

def _unshadow_impl(ctx):
    name = ctx.label.package
    links = {f.short_path.replace("/%s/" % name, "/", 1): f for f in ctx.files.srcs}
    return [DefaultInfo(runfiles = ctx.runfiles(symlinks = links if ctx.label.workspace_name == name else {}))]

unshadow = rule(
    _unshadow_impl,
    attrs = {"srcs": attr.label_list(allow_files = True)},
    doc = """Makes a package importable from a repository of the same name.

    py_binary puts an empty `__init__.py` into each repository's folder, and those folders first on the path, so
    `import lossscale` would give an empty module. This links the package's files into that folder.""",
)
