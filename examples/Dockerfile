# From the repository's root:
#   docker build -f examples/Dockerfile -t mocofast .
#   docker run --gpus all --ipc=host -v /datasets:/datasets:ro -v "$PWD/runs:/runs" mocofast \
#       mocofast pretrain --data.path /datasets/imagenet/train --out /runs/v2
# NVIDIA's image brings torch, Triton, NCCL, DALI and apex, built for each other. Its DALI may be
# older than the 2.2 that mocofast needs, and is then replaced.
ARG NGC_RELEASE=26.05
FROM nvcr.io/nvidia/pytorch:${NGC_RELEASE}-py3

COPY . /opt/mocofast
# Without --no-deps, pip could replace NVIDIA's builds with PyPI's.
RUN pip install --no-cache-dir --no-deps /opt/mocofast \
    && pip install --no-cache-dir \
        braceexpand imagecodecs jinja2 "jsonargparse>=4.40" matplotlib "pillow>=11.3" pytest-benchmark \
        pyyaml rich "s3fs>=2025.3" safetensors tensorboard tifffile "timm>=1.0.16" "urllib3>=2.2" \
    && pip install --no-cache-dir "nvidia-dali-cuda130>=2.2"
CMD ["mocofast", "doctor"]
