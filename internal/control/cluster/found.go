package cluster

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/control/ledger"
	"github.com/berth/berth/internal/control/store"
	"github.com/berth/berth/internal/membership"
	"github.com/berth/berth/internal/pki"
)

// Found makes the host the first server of a cluster, with the data that it has,
// or moves the only server to another address. Data that was restored from
// a cluster's backup keeps that cluster's CA, so its hosts come back.
func (m *Member) Found(ctx context.Context, node string, address api.ServerAddress) error {
	if err := CheckSeat(address); err != nil {
		return err
	}
	alone, err := store.Open(ctx, store.Embedded{Dir: m.Dir, Quota: m.Quota, Log: m.Log})
	if err != nil {
		return err
	}
	defer alone.Close()
	stored, err := alone.Get(ctx, ledger.Key{Kind: ledger.KindSecret, Name: authoritySecret})
	if err != nil {
		return err
	}
	var authority pki.Authority
	switch {
	case m.Host.Record().Seat.IsValid():
		authority, err = m.loadAuthority()
	case stored != nil:
		err = json.Unmarshal(stored, &authority)
	default:
		authority, err = pki.NewAuthority(time.Now())
		authority.First = node
	}
	if err == nil {
		err = cmp.Or(alone.Relocate(ctx, peerOf(address)), m.saveAuthority(authority))
	}
	if err != nil {
		return err
	}
	// This is last, so that a start that is cut off leaves a single host.
	return m.Host.Update(func(r *membership.Record) {
		r.Node, r.Secret, r.Seat = node, cmp.Or(r.Secret, api.NewSecret()), address
		r.Cluster = describe(authority, []api.ServerAddress{address})
	})
}

// Join is [membership.Host.Join] for a host that may have been a single one. Its
// store is set aside, and its agent tells the cluster what it holds.
func (m *Member) Join(ctx context.Context, invite membership.Invite, node string, seat api.ServerAddress) error {
	if store.InUse(m.Dir) {
		return fmt.Errorf("another Berth process is using the data in %s; stop it, and then join", m.Dir)
	}
	return m.Host.Join(ctx, invite, node, seat, func() error {
		if m.Host.Record().Seat.IsValid() || !store.HasData(m.Dir) {
			return nil
		}
		m.Log.Warn("this host had a store of its own, which is set aside as etcd.removed", "dir", m.Dir)
		return store.SetAside(m.Dir)
	})
}
