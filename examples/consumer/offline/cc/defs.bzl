"""The rules built into Bazel 7, under the names of rules_cc."""

# buildifier: disable=native-cc-library
cc_library = native.cc_library

# buildifier: disable=native-cc-toolchain
cc_toolchain = native.cc_toolchain

# buildifier: disable=native-cc-toolchain-suite
cc_toolchain_suite = native.cc_toolchain_suite
