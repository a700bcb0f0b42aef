package cluster

import (
	"log/slog"
	"testing"

	"github.com/berth/berth/internal/control/store"
	"github.com/berth/berth/internal/membership"
	"github.com/berth/berth/internal/testkit/lab"
)

// The first may have run by itself on a new volume, while the others have the cluster's data.
func TestTheFirstPeerBeginsNoClusterWhileAnotherIsSilent(t *testing.T) {
	m := &Member{Dir: t.TempDir(), Log: slog.New(slog.DiscardHandler)}
	alone, err := store.Open(t.Context(), store.Embedded{Dir: m.Dir})
	if err != nil {
		t.Fatal(err)
	}
	alone.Close()
	if m.Host, err = membership.Open(m.Dir); err != nil {
		t.Fatal(err)
	}
	silent := lab.FreeAddress(t)
	peers := Peers{Hosts: []string{"127.0.0.200", silent.Addr().String()}, Self: "127.0.0.200", Listen: silent.String(), AdminSecret: func() string { return "secret" }}
	if err := m.meet(t.Context(), peers); err == nil || m.Host.Joined() {
		t.Errorf("it is in a cluster: %t, %v", m.Host.Joined(), err)
	}
}
