# The best single device.
