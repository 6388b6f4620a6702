"""Where keys and negatives come from: MoCo, and the two mechanisms that the paper compares."""
