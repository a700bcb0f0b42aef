package ports

import (
	"net/netip"
	"testing"

	"github.com/berth/berth/api"
)

func TestLooser(t *testing.T) {
	base := api.Range{
		Ports: api.Spans{{First: 10, Last: 19}}, Allow: []api.Source{"10.1.0.0/16"}, Open: api.OpenClaimed,
		PerSource: api.PerSource{Flows: 32, PacketsPerSecond: 500},
	}
	for name, c := range map[string]struct {
		edit   func(*api.Range)
		looser bool
	}{
		"the same":            {func(*api.Range) {}, false},
		"more numbers":        {func(r *api.Range) { r.Ports = api.Spans{{First: 10, Last: 29}} }, false},
		"fewer numbers":       {func(r *api.Range) { r.Ports = api.Spans{{First: 10, Last: 18}} }, true},
		"a narrower source":   {func(r *api.Range) { r.Allow = []api.Source{"10.1.2.0/24"} }, false},
		"a wider source":      {func(r *api.Range) { r.Allow = []api.Source{"10.0.0.0/8"} }, true},
		"unclaimed ports too": {func(r *api.Range) { r.Open = api.OpenAlways }, true},
		"only one network":    {func(r *api.Range) { r.Network = netip.MustParsePrefix("10.2.0.0/24") }, true},
		"no guard on targets": {func(r *api.Range) { r.GuardTarget = new(false) }, true},
		"fewer nodes":         {func(r *api.Range) { r.Nodes = api.Labels{"pool": "edge"} }, false},
		"no range at all":     {func(r *api.Range) { *r = api.Range{} }, true},
		"a lower limit":       {func(r *api.Range) { r.PerSource.Flows = 8 }, false},
		"a higher limit":      {func(r *api.Range) { r.PerSource.PacketsPerSecond = 501 }, true},
		"no limits":           {func(r *api.Range) { r.PerSource = api.PerSource{} }, true},
	} {
		r := base
		if c.edit(&r); Looser(r, base) != c.looser {
			t.Errorf("%s: want looser to be %t", name, c.looser)
		}
	}
}

func TestOnlyAllAddressesAreNoLooserThanOneNetwork(t *testing.T) {
	base := api.Range{Ports: api.Spans{{First: 10, Last: 19}}, Network: netip.MustParsePrefix("10.2.0.0/24")}
	everywhere, elsewhere := base, base
	everywhere.Network, elsewhere.Network = netip.Prefix{}, netip.MustParsePrefix("10.3.0.0/24")
	if Looser(everywhere, base) {
		t.Error("guarding all addresses counts as looser")
	}
	if !Looser(elsewhere, base) {
		t.Error("guarding another network does not count as looser")
	}
}
