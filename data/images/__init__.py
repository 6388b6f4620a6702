"""What Pillow's `convert("RGB")` gets wrong: broken metadata, deep values and extra bands."""
