#include "go_asm.h"
#include "textflag.h"

// TARGET turns the offset in DI into an address in the Registers at BX.
#define TARGET ADDQ (Registers_mapping+Mapping_Bytes)(BX), DI

// REPORT returns, by way of f if there is a watcher.
#define REPORT(f) CMPQ Registers_watcher(BX), $0; JNE 2(PC); RET; JMP f(SB)

// On amd64, stores to ordinary and to uncached memory leave the processor in program order.
// Only stores to write-combined memory need a fence.

// The store follows earlier stores to ordinary memory, with no fence.
TEXT ·store64(SB), NOSPLIT, $0-24
	MOVQ r+0(FP), BX
	MOVQ at+8(FP), DI
	TARGET
	MOVQ value+16(FP), AX
	MOVQ AX, (DI)
	REPORT(·report64)

TEXT ·flush64(SB), NOSPLIT, $0-24
	MOVQ r+0(FP), BX
	MOVQ at+8(FP), DI
	TARGET
	MOVQ value+16(FP), AX
	SFENCE // The request and its record come before the doorbell.
	MOVQ AX, (DI)
	SFENCE // The doorbell leaves now, before the unlock lets another processor ring it.
	REPORT(·report64)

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

TEXT ·burstBlock(SB), NOSPLIT, $0-24
	MOVQ r+0(FP), BX
	MOVQ at+8(FP), DI
	TARGET
	MOVQ from+16(FP), SI
	SFENCE // The data, the request and its record come before the copy.
	COPY8(0); COPY8(8); COPY8(16); COPY8(24)
	COPY8(32); COPY8(40); COPY8(48); COPY8(56)
	SFENCE // The copy leaves now, before a later doorbell or the unlock.
	REPORT(·reportBlock)
