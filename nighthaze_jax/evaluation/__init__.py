"""Scoring of result images and models, and reports of the scores."""
