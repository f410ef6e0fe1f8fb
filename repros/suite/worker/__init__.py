"""The process that imports torch, runs trials on its ranks and judges them, perhaps on another release of torch."""
