"""The load generator behind `warmroute bench` and `warmroute calibrate`."""
