"""Dense fog removal (Jin et al., ACCV 2022): fog synthesis, losses and the training stages."""
