import gadget

from . import registry

registry.HOOKS.append("plugin")
gadget.set_mode("plugged")
