// SPDX-License-Identifier: MIT
/* Makes the kernel report a WARNING when it is loaded, and carry on. */
#include <linux/module.h>

static int __init splat_init(void)
{
	WARN(1, "a deliberate warning\n");
	return 0;
}
module_init(splat_init);

MODULE_DESCRIPTION("Tests that the guest runner notices a warning");
MODULE_LICENSE("Dual MIT/GPL");
