package firewall

import (
	"testing"
	"time"

	"github.com/berth/berth/api"
)

func TestOfTwoBansOnOneNetworkTheLongerDecides(t *testing.T) {
	ban := func(name string, expires time.Time) api.Ban {
		return api.Ban{Name: name, From: []api.Source{"192.0.2.0/24"}, Expires: expires}
	}
	now := time.Now()
	brief := ban("brief", now.Add(time.Minute))
	for _, longer := range []api.Ban{ban("long", now.Add(time.Hour)), ban("endless", time.Time{})} {
		for _, bans := range [][]api.Ban{{brief, longer}, {longer, brief}} {
			r := NewRules(api.Node{}, nil, nil)
			r.UpdateAccess(Access{Bans: bans})
			if terms := r.TermsOf(banKeys(brief)[0]); !terms.Expires.Equal(longer.Expires) {
				t.Errorf("of %s and %s, %s decides", bans[0].Name, bans[1].Name, terms.name)
			}
		}
	}
}
