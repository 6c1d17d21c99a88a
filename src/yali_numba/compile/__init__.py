"""From kernels' Python source to cubins, and where those are kept. None of it needs a GPU."""
