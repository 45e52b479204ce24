"""The files of Qualcomm's converter."""
