"""PyTorch's own words, by which its errors are told apart."""

IN_PLACE = "one of the variables needed for gradient computation has been modified by an inplace operation"
