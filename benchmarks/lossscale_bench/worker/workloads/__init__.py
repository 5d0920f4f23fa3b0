"""The built-in workloads. `cases` lists them by name, so that only workers import these modules."""
