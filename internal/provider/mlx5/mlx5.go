// Package mlx5 holds the types by which package uverbs will reach this provider. It opens nothing yet.
package mlx5

import (
	"errors"

	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/internal/sys"
	"github.com/goverbs/goverbs/uverbs/work"
)

var Driver = provider.Driver{MinABI: 1, MaxABI: 1, Open: func(*sys.Device) (provider.Context, error) { return nil, errors.ErrUnsupported }}

type (
	QP  struct{ provider.QP }
	CQ  struct{ provider.CQ }
	SRQ struct{ provider.SRQ }
)

func (*QP) PostSend([]work.Send, []provider.Ref) (n int, err error) { return }
func (*QP) PostRecv([]work.Recv) (n int, wasEmpty bool)             { return }
func (*SRQ) PostRecv([]work.Recv) (n int, wasEmpty bool)            { return }
func (*CQ) Poll([]work.Completion) (n int, failed bool)             { return }
