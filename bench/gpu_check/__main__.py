from mocofast.bench.gpu_check.runner import main

if __name__ == "__main__":
    raise SystemExit(main())
