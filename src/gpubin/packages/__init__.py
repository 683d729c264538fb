"""What pip, conda and dpkg record of the files that they install, and the receipt that gpubin leaves with them."""
