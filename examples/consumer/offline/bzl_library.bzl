"""The Java toolchains of Bazel load this rule of skylib, and nothing builds its targets."""

def bzl_library(**_kwargs):
    pass
