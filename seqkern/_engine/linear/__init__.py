"""Matrix products: weight formats, the dense layer and BLAS."""
