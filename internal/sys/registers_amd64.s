#include "textflag.h"

// On amd64, stores to ordinary and to uncached memory leave the processor in program order.
// Only stores to write-combined memory need a fence.

// The store follows earlier stores to ordinary memory, with no fence.
TEXT ·store32(SB), NOSPLIT, $0-12
	MOVQ register+0(FP), DI
	MOVL value+8(FP), AX
	MOVL AX, (DI)
	RET

// The store follows earlier stores to ordinary memory, with no fence.
TEXT ·store64(SB), NOSPLIT, $0-16
	MOVQ register+0(FP), DI
	MOVQ value+8(FP), AX
	MOVQ AX, (DI)
	RET

TEXT ·flush64(SB), NOSPLIT, $0-16
	MOVQ register+0(FP), DI
	MOVQ value+8(FP), AX
	SFENCE // The request and its record come before the doorbell.
	MOVQ AX, (DI)
	SFENCE // The doorbell leaves now, before the unlock lets another processor ring it.
	RET

#define COPY8(at) MOVQ at(SI), AX; MOVQ AX, at(DI)

TEXT ·burst(SB), NOSPLIT, $0-40
	MOVQ to+0(FP), DI
	MOVQ first+8(FP), SI
	MOVQ firstBlocks+16(FP), CX
	MOVQ secondBlocks+32(FP), DX
	SFENCE // The data, the request and its record come before the copy.

next:
	TESTQ CX, CX
	JNZ   block
	TESTQ DX, DX
	JZ    done
	MOVQ  second+24(FP), SI
	XCHGQ CX, DX

block:
	COPY8(0); COPY8(8); COPY8(16); COPY8(24)
	COPY8(32); COPY8(40); COPY8(48); COPY8(56)
	ADDQ $64, SI
	ADDQ $64, DI
	DECQ CX
	JMP  next

done:
	SFENCE // The copy leaves now, before a later doorbell or the unlock.
	RET

TEXT ·burstBlock(SB), NOSPLIT, $0-16
	MOVQ to+0(FP), DI
	MOVQ from+8(FP), SI
	SFENCE // The data, the request and its record come before the copy.
	COPY8(0); COPY8(8); COPY8(16); COPY8(24)
	COPY8(32); COPY8(40); COPY8(48); COPY8(56)
	SFENCE // The copy leaves now, before a later doorbell or the unlock.
	RET

// The processor keeps stores in order, and the call keeps the compiler from moving them.
TEXT ·ToDevice(SB), NOSPLIT, $0-0
	RET

// The processor keeps loads from ordinary memory in order, and ahead of later stores, and a
// device's writes to it are coherent. The call keeps the compiler from moving them.
TEXT ·FromDevice(SB), NOSPLIT, $0-0
	RET
