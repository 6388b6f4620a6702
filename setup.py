"""The script that builds and installs the mocofast package.

`engine`, `kernels`, `data` and `bench` install inside `mocofast`, so that they cannot shadow a
user's own package with a name such as `data`.
"""

import re
from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent
FOLDERS = {"mocofast": "mocofast"} | {
    f"mocofast.{name}": name for name in ("engine", "kernels", "data", "bench")
}
PACKAGES = {*FOLDERS} | {
    f"{package}.{inner}" for package, folder in FOLDERS.items() for inner in find_packages(folder)
}

# These extras read further file formats and storage. Each is imported only if a dataset needs it.
FORMATS = {
    "dicom": ["pydicom>=3", "imagecodecs>=2024.1"],  # See data/images/dicom_codecs.py.
    "gcs": ["gcsfs"],
    "heic": ["pillow-heif>=0.22"],
    "parquet": ["pyarrow>=15"],
    "s3": ["s3fs>=2025.3"],
    "zstd": ["zstandard"],
}

ONNX = ["onnx", "onnxruntime", "onnxscript"]
MLFLOW = ["mlflow-skinny>=3", "alembic", "sqlalchemy"]  # MLflow stores in SQLite by default.

setup(
    name="mocofast",
    version=re.search(r'__version__ = "(.+)"', (HERE / "mocofast/__init__.py").read_text())[1],
    description="A fast engine for MoCo (Momentum Contrast) pretraining",
    long_description=(HERE / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.11",
    packages=sorted(PACKAGES),
    package_dir=FOLDERS,
    package_data={
        "mocofast": ["py.typed", "presets/*.yaml", "ablations/*.yaml", "pages/*"],
        "mocofast.kernels.batch_norm.cpu": ["*.cpp"],
        "mocofast.kernels.host": ["*.cpp"],
    },
    entry_points={"console_scripts": ["mocofast = mocofast.cli:main"]},
    install_requires=[
        "torch>=2.11",
        "torchvision>=0.26",
        "triton>=3.6",
        "braceexpand",
        "fsspec>=2025.3",
        "imagecodecs",
        "jinja2",
        "jsonargparse>=4.40",
        "matplotlib",
        "numpy>=2",
        "packaging",
        "pillow>=11.3",
        "pytest-benchmark>=5",
        "pyyaml",
        "rich",
        "safetensors",
        "tensorboard",
        "tifffile>=2023.2",
        "timm>=1.0.16",
        "urllib3>=2.2",
    ],
    extras_require={
        "dali-cuda12": ["nvidia-dali-cuda120>=2.2"],
        "dali-cuda13": ["nvidia-dali-cuda130>=2.2"],
        **FORMATS,
        "mlflow": MLFLOW,
        "onnx": ONNX,
        "transformers": ["transformers>=5"],
        "wandb": ["wandb>=0.19"],
        "dev": [
            *(package for name in FORMATS for package in FORMATS[name]),
            "datasets>=3",
            "flask-cors",  # It brings Flask, and moto's mock server needs only those two for S3.
            "hypothesis",
            "import-linter",
            *MLFLOW,
            "moto[s3]>=5",
            "mypy",
            "pytest-xdist",
            "rasterio",
            "ruff",
            "scikit-learn",
            "setuptools>=70.1",
            *ONNX,
            "transformers>=5",
            "types-PyYAML",
            "wandb>=0.19",
            "webdataset",
        ],
    },
)
