"""Model files, and conversion of weights from and to other projects' layouts."""
