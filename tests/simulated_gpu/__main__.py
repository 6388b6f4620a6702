import os

if __name__ == "__main__":
    os.environ["TRITON_INTERPRET"] = "1"
    from mocofast.cli import main
    from tests.simulated_gpu.device import simulated_gpu

    with simulated_gpu():
        status = main()
    raise SystemExit(status)
