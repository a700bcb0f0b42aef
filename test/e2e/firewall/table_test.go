//go:build e2e && linux

package firewall_test

import (
	"encoding/json"
	"testing"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/firewall"
	"github.com/berth/berth/internal/node/firewall/nft"
	"github.com/berth/berth/internal/testkit/lab"
)

func (s *site) listing() (listing firewall.Listing) {
	s.t.Helper()
	must(s.t, s.node.Do(func() (err error) {
		listing, err = nft.Show()
		return err
	}))
	return listing
}

// repair waits until the firewall has noticed a change, and then repairs it.
func (s *site) repair(k *nft.Kernel) {
	s.t.Helper()
	select {
	case <-k.Altered():
	case <-time.After(lab.Patience):
		s.t.Fatal("the change to the table went unnoticed")
	}
	must(s.t, k.Repair())
}

func TestTheFirstInstallCutsWhatTheFoundTableForwarded(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	serve(s.container(2), 80)
	serve(s.node, 7000)
	k := s.firewall(standardRanges(), claim("old", "10.244.0.2", api.Port{HostPort: 7000, TargetPort: 80, Protocol: api.UDP}))
	caller := s.connect(s.office, "udp 10.1.0.1:7000")
	k.Close()
	s.firewall(standardRanges(), claim("new", "", api.Port{HostPort: 7000, Protocol: api.UDP}))
	s.carries(caller, "node")
}

func jsonText(t testing.TB, value any) string {
	t.Helper()
	text, err := json.MarshalIndent(value, "", " ")
	must(t, err)
	return string(text)
}
