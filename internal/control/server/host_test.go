package server_test

import (
	"testing"

	"github.com/berth/berth/api"
)

func TestAHostKeepsTheClaimsOfItsNodeAndNoOthers(t *testing.T) {
	s, secrets := cluster(t)
	ctx := t.Context()
	host := s.ClientFor(t, s.Token(t, api.Token{Name: "host-n1", Role: api.RoleHost, Nodes: []string{"n1"}}))
	put := func(name, node string, manager api.Manager, port api.Port) api.Claim {
		c, err := s.Client.PutClaim(ctx, api.Claim{Name: name, Node: node, ManagedBy: manager, Ports: []api.Port{port}})
		must(t, err)
		return c
	}
	db, far := put("db.n1", "n1", api.ManagedByDocker, api.Port{HostPort: 5432}), put("far", "n2", "", api.Port{})
	put("manual", "n1", "", api.Port{})

	// Docker's own token inherits the containers that berth up claimed, and nothing else.
	docker := s.ClientFor(t, secrets["docker"])
	if seen, err := docker.Claims(ctx, api.ClaimFilter{}); err != nil || len(seen) != 1 || seen[0].Name != db.Name {
		t.Errorf("Docker's token sees %+v: %v", seen, err)
	}
	if err := docker.Release(ctx, "manual", ""); api.CodeOf(err) != api.CodeForbidden {
		t.Errorf("Docker's token released another's claim: %v", err)
	}
	must(t, docker.Release(ctx, db.Name, db.UID))

	if seen, err := host.Claims(ctx, api.ClaimFilter{}); err != nil || len(seen) != 1 || seen[0].Name != "manual" {
		t.Errorf("the host sees %+v: %v", seen, err)
	}
	far.Ready = new(false)
	for what, c := range map[string]api.Claim{
		"a change on another node": far,
		"a claim on another node":  {Name: "new", Node: "n2", Ports: []api.Port{{}}},
		"a claim of Nomad's":       {Name: "job.n1", Node: "n1", ManagedBy: api.ManagedByNomad, Ports: []api.Port{{HostPort: 80}}},
	} {
		if _, err := host.PutClaim(ctx, c); api.CodeOf(err) != api.CodeForbidden {
			t.Errorf("%s: %v", what, err)
		}
	}
	if err := host.Release(ctx, far.Name, ""); api.CodeOf(err) != api.CodeForbidden {
		t.Errorf("a release on another node: %v", err)
	}
	db.UID = ""
	_, err := host.PutClaim(ctx, db)
	must(t, err)
}

func TestAHostSucceedsTheProcessThatWasTheAdmin(t *testing.T) {
	s, _ := cluster(t)
	ctx := t.Context()
	host := s.ClientFor(t, s.Token(t, api.Token{Name: "host-n1", Role: api.RoleHost, Nodes: []string{"n1"}}))
	request := api.Claim{Name: "game", Node: "n1", Ports: []api.Port{{}}, Process: &api.Process{PID: 10}}
	first, err := s.Client.PutClaim(ctx, request)
	must(t, err)

	request.Process = &api.Process{PID: 11}
	if _, err := host.PutClaim(ctx, request); api.CodeOf(err) != api.CodeClaimConflict {
		t.Fatalf("another process took the claim without its uid: %v", err)
	}
	request.UID = first.UID
	_, err = host.PutClaim(ctx, request)
	must(t, err)
	if c, err := host.Claim(ctx, "game"); err != nil || c.Process.PID != 11 || c.UID != first.UID {
		t.Fatalf("got %+v: %v", c, err)
	}

	must(t, host.Release(ctx, "game", first.UID))
	request.UID = ""
	if again, err := host.PutClaim(ctx, request); err != nil || again.Ports[0].HostPort != first.Ports[0].HostPort {
		t.Errorf("the name had %v, and now has %v: %v", first.Ports, again.Ports, err)
	}
}
