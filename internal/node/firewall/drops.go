package firewall

import (
	"net/netip"
	"time"

	"github.com/berth/berth/api"
)

// DropCause says why the kernel dropped a packet.
type DropCause string

// The causes.
const (
	DropSource    DropCause = "source"
	DropUnclaimed DropCause = "unclaimed"
	DropShut      DropCause = "shut"
	DropBanned    DropCause = "banned"
	DropFlows     DropCause = "flows"
	DropRate      DropCause = "rate"
)

// DropCauses gives each in words.
func DropCauses() map[DropCause]string {
	return map[DropCause]string{
		DropSource: "the range does not allow this source", DropUnclaimed: "no claim holds the port", DropShut: "the port is closed to other hosts",
		DropBanned: "the source is banned", DropFlows: "the source has too many flows", DropRate: "the source sends too fast",
	}
}

// Words says what the cause means.
func (c DropCause) Words() string { return DropCauses()[c] }

const (
	// DropsKept is how long a source is remembered after its last drop.
	DropsKept = 10 * time.Minute
	// MaxDrops is how many sources and ports are remembered for one cause and IP family.
	MaxDrops = 16384
)

// Drop is the packets of one source to one port that were dropped for one cause.
type Drop struct {
	Source   netip.Addr   `json:"source"`
	Port     api.HostPort `json:"port"`
	Protocol api.Protocol `json:"protocol"`
	Cause    DropCause    `json:"cause"`
	Packets  uint64       `json:"packets"`
	// Ago is the time since the last of them.
	Ago api.Duration `json:"ago"`
}

// RecentDrops is what the kernel remembers of them, the latest first.
type RecentDrops struct {
	// Installed is false if there is no table.
	Installed bool   `json:"installed"`
	Items     []Drop `json:"items"`
	// Full is set if some were not recorded for lack of room.
	Full bool `json:"full,omitzero"`
}
