"""AMD and LLVM formats: offload bundles, offload binaries, kpack archives and code objects."""
