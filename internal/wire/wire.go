// Package wire reads and writes the API's JSON. It gives the same results as
// the json package that it wraps, but takes a quicker way for a claim, which is
// nearly all of a busy server's traffic.
//
// The quick way handles only plain text, numbers and the list of ports itself.
// It hands any other value to the json package, and at the first fault the
// whole document, so every error is that package's.
package wire

import (
	"github.com/go-json-experiment/json"

	"github.com/berth/berth/api"
)

// Marshal encodes a value. The options may only make it more lenient.
func Marshal(v any, opts ...json.Options) ([]byte, error) {
	if c, ok := v.(*api.Claim); ok {
		if data, err := appendClaim(c); err == nil {
			return data, nil
		}
	}
	return json.Marshal(v, opts...)
}

// Unmarshal decodes into a zero value. The only option that it may be given is
// json.RejectUnknownMembers.
func Unmarshal(data []byte, into any, opts ...json.Options) error {
	if c, ok := into.(*api.Claim); ok {
		if readClaim(data, c) {
			return nil
		}
		*c = api.Claim{}
	}
	return json.Unmarshal(data, into, opts...)
}

// member is one field of an object, by its name in JSON.
type member struct {
	name  string
	value any // a pointer to the field
	// omit says that the field is left out of a document.
	omit bool
}

// claimMembers and portMembers repeat the json tags of api.Claim and api.Port,
// in their order. A test keeps them in step.
func claimMembers(c *api.Claim) [17]member {
	return [...]member{
		{"name", &c.Name, c.Name == ""},
		{"uid", &c.UID, c.UID == ""},
		{"node", &c.Node, false},
		{"service", &c.Service, c.Service == ""},
		{"labels", &c.Labels, len(c.Labels) == 0},
		{"targetAddress", &c.TargetAddress, !c.TargetAddress.IsValid()},
		{"ready", &c.Ready, c.Ready == nil},
		{"ports", &c.Ports, false},
		{"managedBy", &c.ManagedBy, c.ManagedBy == ""},
		{"ttl", &c.TTL, c.TTL == 0},
		{"process", &c.Process, c.Process == nil},
		{"mesh", &c.Mesh, c.Mesh == nil},
		{"avoid", &c.Avoid, c.Avoid == nil},
		{"owner", &c.Owner, c.Owner == ""},
		{"created", &c.Created, c.Created.IsZero()},
		{"expires", &c.Expires, c.Expires.IsZero()},
		{"overlaps", &c.Overlaps, len(c.Overlaps) == 0},
	}
}

func portMembers(p *api.Port) [13]member {
	return [...]member{
		{"name", &p.Name, p.Name == ""},
		{"aliases", &p.Aliases, len(p.Aliases) == 0},
		{"range", &p.Range, p.Range == ""},
		{"protocol", (*string)(&p.Protocol), p.Protocol == ""},
		{"policy", (*string)(&p.Policy), p.Policy == ""},
		{"hostPort", (*int)(&p.HostPort), p.HostPort == 0},
		{"targetPort", (*int)(&p.TargetPort), p.TargetPort == 0},
		{"servicePort", (*int)(&p.ServicePort), p.ServicePort == 0},
		{"count", &p.Count, p.Count == 0},
		{"hostAddress", &p.HostAddress, !p.HostAddress.IsValid()},
		{"sidecar", &p.Sidecar, !p.Sidecar},
		{"expose", &p.Expose, !p.Expose},
		{"twinPort", (*int)(&p.TwinPort), p.TwinPort == 0},
	}
}
