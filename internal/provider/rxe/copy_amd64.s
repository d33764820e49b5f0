#include "textflag.h"

// A work.Completion has 64 bytes: the kernel's 48, with the status at 8 and the flags at 36, and
// then the tag and the timestamp. The test holds this to copyPortably.
TEXT ·copyCompletions(SB), NOSPLIT, $0-48
	MOVQ dst_base+0(FP), DI
	MOVQ dst_len+8(FP), CX
	MOVQ slots+24(FP), SI
	MOVQ stride+32(FP), BX
	XORL AX, AX
	XORL DX, DX
	PXOR X3, X3

next:
	MOVOU 0(SI), X0
	MOVOU 16(SI), X1
	MOVOU 32(SI), X2
	ORL   8(SI), AX
	ORL   36(SI), DX
	MOVOU X0, 0(DI)
	MOVOU X1, 16(DI)
	MOVOU X2, 32(DI)
	MOVOU X3, 48(DI)
	ADDQ  BX, SI
	ADDQ  $64, DI
	DECQ  CX
	JNZ   next

	MOVL AX, statuses+40(FP)
	MOVL DX, flags+44(FP)
	RET
