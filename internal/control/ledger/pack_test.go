package ledger

import (
	"encoding/hex"
	"net/netip"
	"reflect"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"github.com/berth/berth/api"
)

func fullClaim() api.Claim {
	return api.Claim{
		Name: "c", UID: "u", Node: "n", Service: "s", Labels: api.Labels{"k": "v", "empty": ""}, TargetAddress: netip.MustParseAddr("fd00::1"),
		Ready: new(false), ManagedBy: "m", TTL: api.Duration(time.Minute), Owner: "o",
		Process: &api.Process{PID: 1, Started: 1 << 63, Boot: "b", Scope: "p"},
		Mesh:    &api.Mesh{Port: "p", Upstreams: []api.Upstream{{Service: "up", LocalPort: 5}}},
		Created: time.Unix(1700000000, 1).UTC(), Expires: time.Unix(1800000000, 2).UTC(),
		Ports: []api.Port{{
			Name: "p", Aliases: []string{"a", "b"}, Range: "r", Protocol: api.TCPUDP, Policy: api.PolicyFixed, HostPort: 7000, TargetPort: 80,
			ServicePort: 10000, Count: 3, HostAddress: netip.MustParseAddr("10.0.0.1"), Sidecar: true, Expose: true, TwinPort: 20000,
		}},
	}
}

// storedFormat1 is fullClaim as format 1 has it. Every release must read it.
const storedFormat1 = "820101630a017512016e1a01732a10fd000000000000000000000000000001300142016d4880b09dc2df016a016f708180a8b1e39fe7cb17788280d09de9ceb8fd1822070a05656d70747922060a016b1201763a280a01701a01722002280130d836385040904e480352040a0000015801600168a09c011201611201625213080110808080808080808080011a01622201705a017062060a0275701005"

func TestEveryFieldSurvivesPacking(t *testing.T) {
	want := fullClaim()
	want.TargetAddresses, want.Ports[0].Sticky = []netip.Addr{want.TargetAddress, netip.MustParseAddr("10.0.0.2")}, true
	want.Ports[0].Family, want.Ports[0].Allow = api.IPv6, []api.Source{"office", "10.0.0.0/8"}
	for _, v := range []reflect.Value{reflect.ValueOf(want), reflect.ValueOf(want.Ports[0]), reflect.ValueOf(*want.Process), reflect.ValueOf(*want.Mesh)} {
		for field, value := range v.Fields() {
			if value.IsZero() && field.Name != "Avoid" && field.Name != "Overlaps" && field.Name != "Status" {
				t.Errorf("%s.%s is new: pack it, and set it in this test", v.Type(), field.Name)
			}
		}
	}
	stored, _ := hex.DecodeString(storedFormat1)
	for data, want := range map[string]api.Claim{string(pack(want)): want, string(stored): fullClaim()} {
		got, err := unpack(data, nil)
		if diff := cmp.Diff(want, got, cmpopts.EquateComparable(netip.Addr{})); err != nil || diff != "" {
			t.Errorf("%v\n%s\n%x", err, diff, pack(want))
		}
	}
}

func FuzzADamagedClaimNeverPanics(f *testing.F) {
	data := pack(fullClaim())
	for end := range data {
		f.Add(data[:end])
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		s := NewState()
		err := s.Apply(Record{Key: Key{KindClaim, "c"}, Value: data, Revision: 1})
		if _, found := s.Claim("c"); found != (err == nil) {
			t.Errorf("found = %t after %v", found, err)
		}
	})
}

// The flags all have one value in storedFormat1, so it cannot tell them apart.
func TestEachFlagOfAPortKeepsItsFieldNumber(t *testing.T) {
	for stored, want := range map[string]api.Port{
		"\x58\x01": {Protocol: api.TCP, Policy: api.PolicyDynamic, Sidecar: true},
		"\x60\x01": {Protocol: api.TCP, Policy: api.PolicyDynamic, Expose: true},
	} {
		if got := unpackPort(fields{rest: stored, damaged: new(false)}); !reflect.DeepEqual(got, want) {
			t.Errorf("%x is read as %+v, want %+v", stored, got, want)
		}
		if got := string(packer{}.port(want)); got != stored {
			t.Errorf("%+v is stored as %x, want %x", want, got, stored)
		}
	}
}
