"""One thin module a device: allocate, upload, launch, hand over."""
