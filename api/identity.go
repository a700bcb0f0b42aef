package api

import "time"

// IdentityLifetime is how long a mesh certificate is valid. Sidecars renew theirs at half that.
const IdentityLifetime = 72 * time.Hour

// ServiceID returns the SPIFFE ID of a service.
func ServiceID(service string) string { return "spiffe://berth/service/" + service }

// IdentityRequest asks for a certificate of a service.
type IdentityRequest struct {
	Service string `json:"service"`
	// CSR is a certificate request in PEM. Only its public key is used.
	CSR string `json:"csr"`
}

// Identity is a certificate of a service in the mesh.
type Identity struct {
	// ID is the SPIFFE ID that the certificate holds.
	ID string `json:"id"`
	// Chain is the certificate in PEM, followed by any intermediates.
	Chain string `json:"chain"`
	// Bundle is the mesh's CA certificates in PEM, against which peers are checked.
	Bundle  string    `json:"bundle"`
	Issued  time.Time `json:"issued"`
	Expires time.Time `json:"expires"`
}

// MayClaim returns an error unless the token may make claims of the service,
// and so may speak as it in the mesh.
func (t Token) MayClaim(service string) error {
	if t.Role != RoleAdmin && t.Role != RoleAdapter && !t.Has(RoleWorkload) {
		return Errorf(CodeForbidden, "token %q has role %s, which cannot act as a service; use a workload token", t.Name, t.Role)
	}
	if t.ManagedBy != "" {
		return Errorf(CodeForbidden, "token %q only records what %s runs, and cannot act as a service; use another workload token", t.Name, t.ManagedBy)
	}
	if !t.AllowsService(service) {
		return Errorf(CodeForbidden, "token %q is limited to the services %v, so it cannot act as %q", t.Name, t.Services, service)
	}
	return nil
}
