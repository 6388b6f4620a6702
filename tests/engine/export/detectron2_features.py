"""Runs in Detectron2's own environment: pooled features from an exported config and weights."""

import sys

import numpy as np
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import get_cfg
from detectron2.modeling import build_model

folder = sys.argv[1]
config = get_cfg()
config.merge_from_file(f"{folder}/w.yaml")
config.MODEL.DEVICE = "cpu"
config.MODEL.RESNETS.OUT_FEATURES = config.MODEL.RPN.IN_FEATURES = ["res5"]
config.MODEL.META_ARCHITECTURE = "ProposalNetwork"
model = build_model(config).eval()
DetectionCheckpointer(model).load(config.MODEL.WEIGHTS)
pixels = torch.from_numpy(np.load(f"{folder}/pixels.npy"))
with torch.no_grad():
    features = model.backbone((pixels - model.pixel_mean) / model.pixel_std)["res5"].mean((2, 3))
np.save(f"{folder}/features.npy", features.numpy())
