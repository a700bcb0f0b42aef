package firewall

import (
	"fmt"
	"net/netip"
	"strings"

	"github.com/berth/berth/api"
)

// SourceVerdict is what a range does with a source at a claimed port that has no grant and no sources of its own.
type SourceVerdict struct {
	Verdict
	// Exempt is the entry of the range's exempt that has the source, if any.
	Exempt api.Match
}

// JudgeSource says what one of the rules' ranges does with a source. A range that they lack allows nobody.
func (r *Rules) JudgeSource(rangeName string, source netip.Addr) SourceVerdict {
	v, p := SourceVerdict{Verdict: Verdict{Range: rangeName, Reason: ReasonSource}}, Packet{Source: source.Unmap().WithZone("")}
	if guard := r.GuardNamed(rangeName); guard != nil {
		if v.Allowed = r.admit(guard, p, &v.Verdict); v.Allowed {
			v.Reason = ReasonClaimed
		}
		v.Verdict, v.Exempt = v.withAccess(), guard.Exempt.Find(r.Sources, p.caller())
	}
	return v
}

// Why says what decided.
func (v SourceVerdict) Why() string {
	why := strings.TrimPrefix(v.String(), "dropped: ")
	if v.Allowed {
		why = fmt.Sprintf("range %q allows %s", v.Range, v.Match)
	}
	if v.Exempt.Found() {
		why += fmt.Sprintf(", and exempts %s from bans", v.Exempt)
	}
	return why
}
