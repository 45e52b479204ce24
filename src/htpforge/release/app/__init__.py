"""The bundle's files for the app's team: a README, a C header and examples."""
