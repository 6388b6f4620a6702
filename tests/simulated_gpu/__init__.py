"""A CUDA device made of CPU tensors, so that the GPU branches execute where there is no GPU.

Every operation runs at once, so the numbers are right whatever the streams do. Beside that, the
simulation works out what a GPU would have been free to reorder, and reports each race.
It cannot check NCCL, cuDNN, the GPU's decoders or speed.

    with simulated_gpu():
        ...                                        # fails at its end if anything raced

    python -m tests.simulated_gpu pretrain ...     # any command, also under torchrun
"""
