// SPDX-License-Identifier: MIT
/*
 * The kernel patches its running code by way of a temporary int3. When QEMU
 * emulates each CPU in a thread of its own, one of them can translate that
 * int3 just as another overwrites it, and keep the stale translation. The
 * kernel then takes a trap that it has no record of, and dies.
 *
 * This module recognises such a trap by there being no int3 in memory, makes
 * QEMU translate the instruction afresh, and runs it again.
 */
#include <linux/kdebug.h>
#include <linux/module.h>
#include <linux/notifier.h>
#include <linux/ptrace.h>
#include <asm/processor-flags.h>

#define INT3 0xcc

static unsigned long repairs;
module_param(repairs, ulong, 0444);
MODULE_PARM_DESC(repairs, "How many stale translations have been dropped");

/* A store, even of the same value, drops the translations that cover it. */
static void touch(u8 *code)
{
	unsigned long cr0;

	asm volatile("mov %%cr0, %0" : "=r"(cr0));
	asm volatile("mov %1, %%cr0; lock orb $0, %0; mov %2, %%cr0"
		     : "+m"(*code)
		     : "r"(cr0 & ~X86_CR0_WP), "r"(cr0)
		     : "cc", "memory");
}

static int on_trap(struct notifier_block *self, unsigned long event, void *data)
{
	struct pt_regs *regs = ((struct die_args *)data)->regs;
	u8 *code;

	if (event != DIE_INT3 || user_mode(regs))
		return NOTIFY_DONE;
	code = (u8 *)regs->ip - 1;
	if (READ_ONCE(*code) == INT3)
		return NOTIFY_DONE;
	touch(code);
	regs->ip--;
	repairs++;
	return NOTIFY_STOP;
}

static struct notifier_block notifier = { .notifier_call = on_trap };

static int __init int3fix_init(void)
{
	return register_die_notifier(&notifier);
}
module_init(int3fix_init);

MODULE_DESCRIPTION("Survives QEMU's stale translations of patched kernel code");
MODULE_LICENSE("Dual MIT/GPL");
