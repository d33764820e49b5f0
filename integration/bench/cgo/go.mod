module github.com/goverbs/goverbs/integration/bench/cgo

go 1.26.0
