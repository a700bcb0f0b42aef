package reconcile

import (
	"context"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
)

// CheckToken returns what the server says of the client's token, and refuses
// one that cannot act as the system's adapter.
func CheckToken(ctx context.Context, berth *client.Client, system string) (api.Info, error) {
	info, err := berth.Info(ctx)
	manager := api.Manager(system)
	if err != nil || info.Role == api.RoleAdapter || info.Role == api.RoleAdmin || info.ManagedBy == manager || info.Role == api.RoleHost && manager == api.ManagedByDocker {
		return info, err
	}
	arguments := system + " --role adapter"
	if manager == api.ManagedByDocker {
		arguments = "host-NODE --role host --node NODE"
	}
	return info, api.Errorf(api.CodeForbidden, "token %q has role %s; make one for this: berth token create %s", info.Token, info.Role, arguments)
}
