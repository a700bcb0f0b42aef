package nft

import (
	"context"
	"slices"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/addresses"
	"github.com/berth/berth/internal/node/sockets"
	"github.com/berth/berth/internal/wait"
)

// maxFormer bounds the addresses that are remembered after the host has lost them.
const maxFormer = 1024

// ephemeralPorts falls back on the kernel's default.
func ephemeralPorts() api.Span {
	if e, err := sockets.EphemeralPorts(); err == nil {
		return e.Bounds
	}
	return api.Span{First: 32768, Last: 60999}
}

// startHostWatch keeps the plan's addresses current.
func (k *Kernel) startHostWatch() (stop func(), err error) {
	if k.routes, err = addresses.Watch(); err != nil {
		return nil, err
	}
	k.closers = append(k.closers, k.routes.Close)
	k.ephemeral = ephemeralPorts()
	if k.host, err = k.routes.Read(); err != nil {
		return nil, err
	}
	return background(func(ctx context.Context) {
		context.AfterFunc(ctx, k.routes.Stop)
		for k.routes.Await() {
			began := time.Now()
			host, err := k.routes.Read()
			for ; err != nil && wait.For(ctx, time.Second); host, err = k.routes.Read() {
				k.log.Warn("cannot follow the host's addresses; trying again", "error", err)
			}
			if err == nil {
				k.setHost(host)
			}
			wait.For(ctx, 4*time.Since(began)) // Services come by the thousand
		}
	}), nil
}

func (k *Kernel) setHost(host addresses.Host) {
	k.mu.Lock()
	was := k.host
	k.host = host
	former := slices.Concat(k.former.Own, was.Beyond(host))
	k.former.Own = former[max(0, len(former)-maxFormer):]
	if len(host.Beyond(was)) > 0 {
		k.due.NoteAll() // its flows may have missed a change
		wait.Wake(k.wake)
	}
	reshapes := k.lacks[featureFib] && !was.Equal(host) || !slices.Equal(was.Services, host.Services)
	k.mu.Unlock()
	if reshapes {
		k.change(func() error { return k.increment(update{reshapes: true}) })
	}
}
