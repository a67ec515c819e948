"""torchvision's Faster R-CNN on any timm backbone."""
