"""Container images, in a tarball or a folder. Any tarball is read as one until it proves not to be."""
