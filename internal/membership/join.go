package membership

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/pki"
)

// Used reports whether the host has joined with this invite.
func (h *Host) Used(invite Invite) bool { return slices.Contains(h.Record().Invites, invite.Secret) }

// Join uses up an invite. The host becomes a node, and with a valid seat it is to become a server there.
// Accepted is called once the servers have let it in, and before that is saved.
//
// The host chooses its secret, and saves it first. So a join that was cut off
// at any point can be repeated with the same invite, also after its time.
func (h *Host) Join(ctx context.Context, invite Invite, node string, seat api.ServerAddress, accepted func() error) error {
	if known := h.Record().Cluster.ID; known != "" && known != invite.Cluster {
		return fmt.Errorf("this host is in another cluster; to move it, stop Berth here, and give another --data or remove %s", filepath.Dir(h.dir))
	}
	secret := cmp.Or(h.Record().Secret, api.NewSecret())
	trust := pki.Pinned(invite.Pin)
	if h.Joined() { // its secret must reach no other cluster
		trust = h.settings.Load().TLS
	}
	with := func(secret string) (*client.Client, error) {
		return client.New(client.Config{Servers: urls(invite.Servers), Token: secret, TLS: trust, RetryFor: 10 * time.Second})
	}
	guest, guestErr := with(invite.Secret)
	own, ownErr := with(secret)
	if err := cmp.Or(guestErr, ownErr); err != nil {
		return err
	}
	defer guest.Close()
	defer own.Close()

	cluster, err := guest.Cluster(ctx, "")
	if err == nil {
		err = h.Update(func(r *Record) { r.Secret = secret })
	}
	if err == nil {
		_, err = guest.Redeem(ctx, api.HostRequest{Node: node, Secret: secret, Server: seat.IsValid()})
	}
	if api.CodeOf(err) == api.CodeUnauthenticated { // perhaps by this host, which never got the reply
		var info api.Info
		if info, err = own.Info(ctx); err == nil && info.Token != api.HostToken(node) {
			return fmt.Errorf("this host has joined as node %s; give that as --node", strings.TrimPrefix(info.Token, api.HostToken("")))
		} else if err == nil {
			cluster, err = own.Cluster(ctx, "")
		}
	}
	switch api.CodeOf(err) {
	case api.CodeUnauthenticated:
		return errors.New("the invite has been used or revoked, or its time is over; make another on a server: berth invite")
	case api.CodeUnavailable:
		return fmt.Errorf("%w; this host must reach that port of the servers, and the same command can be run again", err)
	}
	if err == nil {
		err = accepted()
	}
	if err != nil {
		return err
	}
	return h.Update(func(r *Record) {
		r.Node, r.Cluster, r.Invites = node, cluster, append(r.Invites, invite.Secret)
		if !r.Seat.IsValid() {
			r.Seat, r.Joining = seat, seat.IsValid()
		}
	})
}
