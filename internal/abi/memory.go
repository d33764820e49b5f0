package abi

// AllocPD is struct ib_uverbs_alloc_pd.
type AllocPD struct {
	_ uint64
}

// AllocPDResp is struct ib_uverbs_alloc_pd_resp.
type AllocPDResp struct {
	PDHandle uint32
}

// RegMR is struct ib_uverbs_reg_mr.
type RegMR struct {
	_           uint64
	Start       uint64
	Length      uint64
	HCAVA       uint64
	PDHandle    uint32
	AccessFlags uint32
}

// RegMRResp is struct ib_uverbs_reg_mr_resp.
type RegMRResp struct {
	MRHandle uint32
	LKey     uint32
	RKey     uint32
}

// DeregMR is struct ib_uverbs_dereg_mr.
type DeregMR struct {
	MRHandle uint32
}

// ReregMR is struct ib_uverbs_rereg_mr.
type ReregMR struct {
	_           uint64
	MRHandle    uint32
	Flags       uint32
	Start       uint64
	Length      uint64
	HCAVA       uint64
	PDHandle    uint32
	AccessFlags uint32
}

// ReregMRResp is struct ib_uverbs_rereg_mr_resp.
type ReregMRResp struct {
	LKey uint32
	RKey uint32
}

// AllocMW is struct ib_uverbs_alloc_mw.
type AllocMW struct {
	_        uint64
	PDHandle uint32
	MWType   uint8
	_        [3]byte
}

// AllocMWResp is struct ib_uverbs_alloc_mw_resp.
type AllocMWResp struct {
	MWHandle uint32
	RKey     uint32
}
