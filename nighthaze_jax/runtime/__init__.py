"""The process and its devices: target platform, execution settings, caches and allocator."""
