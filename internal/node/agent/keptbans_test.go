package agent

import (
	"testing"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/control/store"
	"github.com/berth/berth/internal/node/firewall"
)

func keepsBans(names string) func(api.Node) bool {
	return func(n api.Node) bool { return n.Status.KeptBans == names && recovered(n) }
}

func TestARestoreDoesNotNarrowABan(t *testing.T) {
	t.Parallel()
	s, _, r := private(t)
	put := func(name string, lasts time.Duration, from ...api.Source) {
		must(s.Client.PutBan(t.Context(), api.Ban{Name: name, From: from, For: api.Duration(lasts)}))(t)
	}
	put("list", 0, "203.0.113.7")
	put("longer", time.Hour, "203.0.113.8")
	put("shorter", 0, "203.0.113.0/24")
	backup := must(s.Registry.Backup(t.Context()))(t)
	put("longer", 5*time.Hour, "203.0.113.8")
	put("shorter", time.Hour, "203.0.113.9")
	put("list", 0, "203.0.113.7", "192.0.2.9")
	r.decides(17000, firewall.ReasonBanned)

	s = replace(t, s, restored(t, backup))
	awaitNode(t, s, "the kept bans", keepsBans("list, longer"))
	r.decides(17000, firewall.ReasonBanned)
	s = replace(t, s, s.Store.(*store.Store))
	check(t, s.Client.RemoveBan(t.Context(), "shorter"))
	r.until("the next snapshot", func() bool {
		return r.rules.Verdict(firewall.Packet{Source: ip("203.0.113.9"), Protocol: api.TCP, Port: 17000}).Reason != firewall.ReasonBanned
	})
	r.decides(17000, firewall.ReasonBanned)

	// An admin's word on a name ends the keeping.
	put("list", 0, "203.0.113.7")
	r.decides(17000, firewall.ReasonSource)
	check(t, s.Client.RemoveBan(t.Context(), "longer"))
	awaitNode(t, s, "no ban to be kept", keepsBans(""))
}
