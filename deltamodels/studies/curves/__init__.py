"""Learning-curve studies: the error at increasing training sizes ("anchors"), under noise, binning and PCA."""
