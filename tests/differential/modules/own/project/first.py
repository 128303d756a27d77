from gadget import unusual

unusual.remember("registered")
