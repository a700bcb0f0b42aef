package agent

import (
	"net/netip"
	"testing"
)

func TestANodeFollowsTheDefaultRoute(t *testing.T) {
	loopback, bridge := netip.MustParseAddr("127.0.0.1"), netip.MustParseAddr("172.17.0.1")
	first, second := netip.MustParseAddr("10.0.0.5"), netip.MustParseAddr("10.0.0.6")
	for name, c := range map[string]struct {
		host      hostAddresses
		was, want netip.Addr
	}{
		"there is no network yet":          {hostAddresses{}, loopback, loopback},
		"a network without a route comes":  {hostAddresses{any: first}, loopback, first},
		"the route comes after a bridge":   {hostAddresses{first, first}, bridge, first},
		"the lease brings another address": {hostAddresses{second, second}, first, second},
		"the link is down":                 {hostAddresses{}, first, first},
		"only a bridge is left":            {hostAddresses{any: bridge}, first, first},
	} {
		if got := c.host.after(c.was); got != c.want {
			t.Errorf("%s: got %s, want %s", name, got, c.want)
		}
	}
}
