"""Writers of small inputs for every format. They never import gpubin, so a misread layout cannot cancel out."""
